"""The images' health check: exits with 0 when the service in this container is ready."""

import os
import sys
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(os.environ["SEQSERVE_PORT"]))
connection.request("GET", "/health/ready")
sys.exit(connection.getresponse().status != 200)
