"""The program of a reward process. Calls run on its main thread, where a function may use `signal`."""

import ctypes
import pickle
import signal
import sys
from multiprocessing.connection import Connection

from hpo.errors import HpoError, user_traceback
from hpo.rewards.functions import Failure
from hpo.seeding import seed_global_generators

_PR_SET_PDEATHSIG = 1


def serve(connection: Connection) -> None:
    try:
        source = pickle.loads(connection.recv_bytes())
        function = source.load()
    except HpoError as error:
        connection.send_bytes(pickle.dumps(Failure(str(error))))
        return
    reply = pickle.dumps(None)
    while True:
        connection.send_bytes(reply)
        args, kwargs, key = pickle.loads(connection.recv_bytes())
        seed_global_generators(source.seed, "reward", key)
        try:
            reply = pickle.dumps(function(*args, **kwargs))
        except BaseException as error:  # Time limits that users set by signal often raise outside of Exception.
            reply = pickle.dumps(Failure(user_traceback(error)))
        sys.stdout.flush()  # This process ends by being killed, which would lose what the function printed.


if __name__ == "__main__":
    if sys.platform == "linux":  # A function that spins never sees its pipe close when the controller is killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit()
