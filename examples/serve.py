"""Serves a saved predictor over HTTP, to many clients at once.

python examples/serve.py fast.h5 [port]
curl localhost:8000 -d '{"x": [[0.1, 0.2]]}'

The file is from `inference.moments(...).save`. `Draws.load` reads one from `Draws.save`.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import bayesconv as bc

MAX_BYTES = 2**24


def make_server(predictor, port):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                size = int(self.headers["Content-Length"])
                if not 0 < size <= MAX_BYTES:
                    raise ValueError(f"The body must hold 1 to {MAX_BYTES} bytes. Received: {size}")
                x = np.array(json.loads(self.rfile.read(size))["x"], "float32")
                p = predictor.predict_distribution(x, verbose=False)
                status, reply = 200, {"mean": p.mean.tolist(), "epistemic": p.epistemic.tolist()}
            except (ValueError, TypeError, KeyError, FloatingPointError) as error:
                status, reply = 400, {"error": repr(error)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    port = int(sys.argv[2]) if len(sys.argv) > 2 else 8000
    make_server(bc.inference.MomentPredictor.load(sys.argv[1]), port).serve_forever()
