import os
import subprocess
import sys


def test_compiled_code_is_kept_and_a_damaged_entry_is_compiled_again(tmp_path):
    def start():
        command = [sys.executable, "-c", "import shoal_worker.backends.cpu.team"]
        subprocess.run(command, env=os.environ | {"SHOAL_CACHE_DIR": str(tmp_path)}, check=True)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("kernels/*/*.nbc")}

    first = start()
    assert first
    assert start() == first
    for path in first:
        path.write_bytes(b"")
    assert start().keys() == first.keys()
    assert all(path.stat().st_size for path in first)
