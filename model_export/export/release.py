"""The check of a new version against the served one, before the new one is published.

The verdict goes into the new manifest, so no service ever sees the version without it.
Changed inputs and lost labels need no scores: `seqserve.served` finds those by itself.
"""

import math
from dataclasses import dataclass

from scipy.stats import fisher_exact

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.evaluate.compare import Change, measure_changes
from seqserve.evaluate.metrics import HIGHER_IS_BETTER, Clusters
from seqserve.evaluate.scoring import Holdout
from seqserve.evaluate.summary import find_best_baseline
from seqserve.kinds import signature_of
from seqserve.model import Model, load
from seqserve.promotion import promote
from seqserve.runtime.bundle import Bundle, Manifest, read_releases
from seqserve.served import PIN, choose_versions, find_served
from seqserve.task import Runner

# The noise of an ordinary retrain: a fall in a share of right answers, and a rise in an error as a
# share of it. Each allowance below grows where few rows were scored.
ORDINARY_FALL, ORDINARY_RISE = 0.02, 0.1
WEAK = 0.9  # of the baseline's error: a model that errs more has learned next to nothing
FEWEST_MISTAKES = 5  # of the baseline, for it to be beaten
CHANCE = 0.01
SHRUNK = 0.25  # of the served version's training items
# A model that is tuned on fewer items may forget the rest, so its validation rows must clear it.
FEW_TO_TUNE, FEW_A_LABEL = 0.5, 20  # of the served version's items; or else items a label
CHECKED_ROWS, CHECKED_A_LABEL = 50, 3
PROVEN_FALL, UNLIKE = 0.05, 0.15  # falls in a share of right answers; an error may rise twice that


@dataclass(frozen=True)
class Standing:
    """A version's error on its own validation data, beside the best baseline's."""

    name: str  # of the score
    score: float
    baseline: float
    count: int  # of items or forecasts
    ratio: float  # of the model's error to the baseline's
    units: object = None  # scores in other units cannot be compared
    trained_items: int = 0  # 0 for a forecaster, and for a model that was not trained here

    @property
    def is_share(self) -> bool:
        return self.name in HIGHER_IS_BETTER

    @property
    def loses_to_baseline(self) -> bool:
        can_win = not self.is_share or self.count * (1 - self.baseline) >= FEWEST_MISTAKES
        return can_win and self.ratio >= 1

    @property
    def allowed_rise(self) -> float:
        return 1 + 2 * ORDINARY_RISE + 3 / math.sqrt(self.count)

    def has_fallen_from(self, old: "Standing") -> bool:
        """Whether the score is worse than the other's, by more than the choice of rows explains."""
        if (self.name, self.units) != (old.name, old.units):
            return False
        if not self.is_share:
            return self.score > old.score * max(self.allowed_rise, old.allowed_rise)
        right = round(self.count * self.score)
        expected = round(old.count * max(0, old.score - ORDINARY_FALL))
        table = [[right, self.count - right], [expected, old.count - expected]]
        return bool(fisher_exact(table, alternative="less").pvalue < CHANCE)


def read_standing(manifest: Manifest) -> Standing | None:
    """Reads a version's stored validation scores. Gives None without any, or for an embedder."""
    if not (scores := manifest.validation_scores) or not scores["baselines"]:
        return None
    name = next(each for each in ("rmse", "entity_f1", "accuracy", "mae") if each in scores)
    own, best = scores[name], find_best_baseline(scores, name)[1]
    ratio = divide(1 - own, 1 - best) if name in HIGHER_IS_BETTER else divide(own, best)
    if "windows" not in scores:
        trained = (manifest.training or {}).get("items", 0)
        return Standing(name, own, best, scores["items"], ratio, trained_items=trained)
    if manifest.contract.get("sparse"):  # such series have a median of 0, so the mean is judged
        own, best = scores["mean_mse"] ** 0.5, find_best_baseline(scores, "mse")[1] ** 0.5
        name, ratio = "rmse", divide(own, best)
    elif scores["mase"] is not None:
        ratio = divide(scores["mase"], find_best_baseline(scores, "mase")[1])
    units = scores["horizon"], scores["scaled"]
    return Standing(name, own, best, scores["windows"], ratio, units)


def divide(error: float, baseline: float) -> float:
    """Divides an error by the baseline's. A perfect baseline cannot be beaten, and gives 0."""
    return error / baseline if baseline > 0 else 0.0


@dataclass(frozen=True)
class Trial:
    """A new model against the served one, on the rows of a holdout that neither has learned."""

    change: Change  # in the deciding score
    clusters: Clusters
    count: int  # of items or steps
    unlearned: float  # their share of the holdout

    @property
    def is_clearly_worse(self) -> bool:
        """Whether even the kind end of the interval is beyond an ordinary retrain's noise."""
        change, margin = self.change, 1 / self.clusters.count
        if change.interval is None:
            return False
        if change.name in HIGHER_IS_BETTER:
            return -change.interval[1] > ORDINARY_FALL / 2 + margin
        return change.interval[0] > change.old * (ORDINARY_RISE + 3 * margin)


def run_trial(
    holdout: Holdout, candidate: Runner, served: Model, learned: Array | None
) -> Trial | None:
    """Sets the candidate against the served model. Gives None if no rows can tell them apart."""
    try:
        contest = holdout.cluster_unlearned(served, candidate, learned)
    except InputError as error:
        progress.print(f"Version {served.bundle.version} cannot answer the same rows. {error}")
        return None
    if contest is None:
        return None
    old, new, rows, total = contest
    deciding, *_ = measure_changes([old.rescore, new.rescore], new.count)[0, 1]
    return Trial(deciding, new, rows, rows / total)


def find_reason_to_hold(
    staged: Bundle,
    candidate: Runner,
    holdout: Holdout | None,
    learned: Array | None,
    origin: Bundle | None,
) -> str | None:
    """Says why a staged version must not replace the served one by itself, or gives None.

    The `candidate` is judged as it was before any refit on `holdout`. `learned` has the digests of
    what it had learned before this run, and `origin` is the version whose weights it has, if any.
    """
    model, new = staged.folder.parent, read_standing(staged.manifest)
    try:
        choice = choose_versions(model)
    except InputError:
        return "the folder did not say which version was served, so none was compared with it"
    version = find_served(model, choice)
    if origin and origin.version not in choice.candidates and origin.manifest.held_because:
        return origin.manifest.held_because
    manifest = staged.manifest
    facts = manifest.training or {}
    is_tuned = "parent" in facts and "teacher" not in facts and not origin
    if version is None or not (new or is_tuned) or (origin and origin.version == version):
        return None
    served = load(model / version, device="cpu")
    if signature_of(staged).change_from(signature_of(served.bundle)):
        return judge_standings(new, None, None, version) if new else None
    trial = run_trial(holdout, candidate, served, learned) if holdout else None
    if trial and trial.is_clearly_worse:
        return (
            f"it is clearly worse than version {version} on {trial.clusters} that neither has "
            f"learned: {trial.change.name} {trial.change.new:.4g} against {trial.change.old:.4g}"
        )
    old = read_standing(served.bundle.manifest)
    why = judge_standings(new, old, trial, version) if new else None
    if not why and is_tuned:
        why = judge_tuning(manifest, served.bundle, trial)
    elif not why and new and old and learned is None:
        why = judge_shrinkage(new, old, version)
    if new and new.loses_to_baseline and not why:
        progress.print(f"It is not held back, since version {version} was no better on this table.")
    return why


def judge_standings(
    new: Standing, old: Standing | None, trial: Trial | None, version: str
) -> str | None:
    """Judges by each version's own validation score, which it earned before it learned those rows.

    That finds data with nothing to learn in it, such as shuffled values, on which the served
    version does no better. It also stands in where that version has learned most of the rows.
    """
    unlearned = trial.unlearned if trial else 0.0
    figures = f"{new.name} {new.score:.4g} against the baseline's {new.baseline:.4g}"
    # A model that was as weak on the same table is no reason to keep the newer rows out.
    is_retrain_of_weak = old and old.ratio > WEAK and unlearned < 1
    if new.loses_to_baseline and not is_retrain_of_weak:
        return f"it is not worth serving: it is no better than a simple baseline ({figures})"
    if not old or not new.has_fallen_from(old):
        return None
    if unlearned >= 0.5:  # other data, which may just be harder, or on another scale
        if new.ratio <= min(WEAK, max(old.ratio, WEAK - 1 / math.sqrt(new.count))):
            return None
        return (
            f"it is not worth serving: it has learned next to nothing ({figures}), where version "
            f"{version} had {old.score:.4g}"
        )
    if not new.is_share and new.ratio <= old.ratio * new.allowed_rise:  # the baseline rose too
        return None
    return (
        f"it is clearly worse than version {version} on rows that each was yet to learn: "
        f"{new.name} {new.score:.4g} against {old.score:.4g}"
    )


def judge_shrinkage(new: Standing, old: Standing, version: str) -> str | None:
    """Judges a model that was trained afresh on a fraction of the data, such as a cut-off file.

    Its validation rows are too few to prove a fall, so it does not get the benefit of the doubt.
    """
    if new.is_share:
        is_lower = new.score < old.score - ORDINARY_FALL
    else:
        is_lower = new.score > old.score * (1 + ORDINARY_RISE)
    if not (is_lower and 0 < new.trained_items < SHRUNK * old.trained_items):
        return None
    return (
        f"it was trained on {new.trained_items:,} items where version {version} had "
        f"{old.trained_items:,}, and scores worse: "
        f"{new.name} {new.score:.4g} against {old.score:.4g}"
    )


def judge_tuning(manifest: Manifest, served: Bundle, trial: Trial | None) -> str | None:
    """Judges a model that was tuned `--from` another on a fraction of the served version's data."""
    items, known = ((each.training or {}).get("items", 0) for each in (manifest, served.manifest))
    labels = len(manifest.contract.get("labels", ()))
    enough = FEW_TO_TUNE * known or FEW_A_LABEL * labels
    if not 0 < items < enough:  # a forecaster counts no items
        return None
    if trial and rules_out_forgetting(trial, read_standing(served.manifest), labels):
        return None
    return (
        f"it was tuned on only {items:,} items, which cannot show that it still knows what version "
        f"{served.version} did. Add them to that version's training file, or check it with "
        "`promote --if-better`"
    )


def rules_out_forgetting(trial: Trial, old: Standing | None, labels: int) -> bool:
    """Whether enough rows show no loss, and are like those that the served version learned.

    Its own mistakes are not, so winning on a file of corrections proves nothing about the rest.
    """
    name, served, interval = trial.change.name, trial.change.old, trial.change.interval
    if interval is None or trial.count < max(CHECKED_ROWS, CHECKED_A_LABEL * labels):
        return False
    usual = old.score if old and old.name == name else served
    if name in HIGHER_IS_BETTER:
        return interval[0] > -PROVEN_FALL and served > usual - UNLIKE
    return interval[1] < served * 2 * PROVEN_FALL and served < usual * (1 + 2 * UNLIKE)


def describe_hold(bundle: Bundle) -> str | None:
    """Says why a published version is not served and how to serve it, or gives None."""
    model, version = bundle.folder.parent, bundle.version
    try:
        choice = choose_versions(model)
    except InputError as error:
        return str(error)
    if not (why := choice.held.get(version)):
        return None
    command = choice.promote_command(model, version)
    return f"Version {version} is held back: {why}.\nTo serve it anyway: {command}"


def announce_release(bundle: Bundle, *, force: bool) -> None:
    """Prints why a published version is held back, if it is, or with `force` promotes it."""
    model = bundle.folder.parent
    if (notice := describe_hold(bundle)) and force:
        follow = read_releases(model).follows and not (model / PIN).exists()
        notice = promote(model, bundle.version, follow=follow)
    if notice:
        progress.print(notice)
