"""Every route, by name."""

from .anomalies.route import ANOMALIES
from .encoder.classify.route import CLASSIFY
from .encoder.embed.route import EMBED
from .encoder.regress.route import REGRESS
from .forecaster.route import FORECAST
from .routes.route import Route
from .routes.task import Task

ROUTES = {route.name: route for route in (CLASSIFY, FORECAST, ANOMALIES, REGRESS, EMBED)}


def routes_for(task: type[Task]) -> dict[str, Route]:
    """The routes that a kind of model answers."""
    return {
        name: route
        for name, route in ROUTES.items()
        if task.serves in (route.serves, *route.also_serves) and task.field in route.item_fields
    }
