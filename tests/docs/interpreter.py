"""usage: interpreter.py REQUESTS REPLIES

Runs files as one main module. A request is a line with a file and its log. The reply is "ok" or "failed".
"""

import os
import sys
import types
from pathlib import Path

if __name__ == "__main__":
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path[0] = os.getcwd()
    with open(sys.argv[1]) as requests, open(sys.argv[2], "w") as replies:
        for request in requests:
            main.__file__, log = request.split()
            with open(log, "a") as output:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
            try:
                exec(compile(Path(main.__file__).read_text(), main.__file__, "exec"), vars(main))
            except Exception:
                sys.excepthook(*sys.exc_info())
                print("failed", file=replies, flush=True)
            else:
                print("ok", file=replies, flush=True)
