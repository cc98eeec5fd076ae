import multiprocessing
import threading

import pytest

from foveate.concurrency.forking import ProcessLock


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_acquires_a_lock_that_another_thread_held():
    lock = ProcessLock()
    holder = threading.Thread(target=lock.__enter__)
    holder.start()
    holder.join()
    child = multiprocessing.get_context("fork").Process(target=lock.__enter__, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
