"""Other forms of one model, for validation to choose from: on a log scale, or with no season."""

from seqserve.core.arrays import Floats
from seqserve.forecaster.covariates import Covariate
from seqserve.forecaster.trained import ForecasterContract

from ..settings import override


def on_log_scale(contract: ForecasterContract, values: Floats) -> ForecasterContract | None:
    """Positive covariates that are known in advance go with it, so a slope is an elasticity."""
    positive = values[values > 0]
    if not len(positive):
        return None

    def logged(covariate: Covariate) -> Covariate:
        return override(covariate, {"log": bool(covariate.range and covariate.range[0] > 0)})

    future = tuple(map(logged, contract.future))
    return override(contract, {"log_unit": float(positive.min()), "future": future})


def without_season(contract: ForecasterContract) -> ForecasterContract | None:
    """Where promotions drive a series, the last season shows little but the last promotions."""
    if not contract.future or contract.season == 1:
        return None
    return override(contract, {"seasonal": False})
