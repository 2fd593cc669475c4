"""Every route, by name."""

from .anomalies.route import ANOMALIES
from .classify.route import CLASSIFY
from .embed.route import EMBED
from .forecast.route import FORECAST
from .regress.route import REGRESS
from .route import Route
from .task import Task

ROUTES = {route.name: route for route in (CLASSIFY, FORECAST, ANOMALIES, REGRESS, EMBED)}


def routes_for(task: type[Task]) -> dict[str, Route]:
    """The routes that a kind of model answers."""
    return {
        name: route
        for name, route in ROUTES.items()
        if task.serves in (route.serves, *route.also_serves) and task.field in route.item_fields
    }
