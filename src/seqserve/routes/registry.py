"""Every route, by name."""

from .classify.route import CLASSIFY
from .forecast.route import FORECAST

ROUTES = {route.name: route for route in (CLASSIFY, FORECAST)}
