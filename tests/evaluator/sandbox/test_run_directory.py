"""A run can write in its own directory, up to a limit."""

import pytest

from gridarena.plugins.errors import AgentError

MEGABYTE = "b'x' * (1 << 20)"
MAP_AND_DELETE = f"""
libc = ctypes.CDLL(None)
for index in range(3):
    with open(str(index), 'w+b') as file:
        file.write({MEGABYTE} * 3)
        file.flush()
        libc.mmap(None, ctypes.c_size_t(1), mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0))
    os.unlink(str(index))
"""
EXCESSES = {
    "one large file": f"open('large', 'wb').write({MEGABYTE} * 20)",
    "several files": f"[open(str(index), 'wb').write({MEGABYTE}) for index in range(5)]",
    "a file in a subdirectory": f"os.makedirs('a/b'); open('a/b/c', 'wb').write({MEGABYTE} * 5)",
    "a file of the upload": f"open('agent.py', 'ab').write({MEGABYTE} * 5)",
    "many empty files": "[open(str(index), 'w').close() for index in range(1100)]",
    "a deleted file that is open": f"self.file = open('a', 'wb'); os.unlink('a'); self.file.write({MEGABYTE} * 5)",
    "deleted files that are mapped": MAP_AND_DELETE,
    "deep directories": "for _ in range(30): os.mkdir('x' * 200); os.chdir('x' * 200)",
}
DENIED = {
    "a file without a name": "os.open('.', os.O_TMPFILE | os.O_WRONLY)",
    "a directory that cannot be listed": "os.mkdir('hidden', 0o300)",
    "a symbolic link": "os.symlink('/', 'root')",
    "a named pipe": "os.mkfifo('pipe')",
    "a file beside its directory": "open(os.environ['HOME'] + '/../file', 'w')",
    "moving a file out": "os.rename('agent.py', os.environ['HOME'] + '/../file')",
}


@pytest.mark.parametrize("lines", EXCESSES.values(), ids=EXCESSES)
def test_writing_past_the_limit_fails_the_run(run, lines):
    with pytest.raises(AgentError, match="wrote more than 4 MB or 1,000 files") as error:
        run(lines, scratch_mb=4)
    assert error.value.limit == "scratch"


@pytest.mark.parametrize("lines", DENIED.values(), ids=DENIED)
def test_an_entry_that_could_escape_the_limit_is_denied(run, lines):
    with pytest.raises(AgentError, match="PermissionError"):
        run(lines)


def test_deleted_files_do_not_count(run):
    lines = f"""
        import tempfile
        with tempfile.TemporaryDirectory() as directory, open(directory + '/file', 'w+b') as file:
            file.write({MEGABYTE} * 3)
            file.flush()
            os.fsync(file.fileno())
            with mmap.mmap(file.fileno(), 0):
                os.unlink(file.name)
                time.sleep(0.03)
    """
    assert run(lines, steps=5, scratch_mb=4).episodes[0].steps == 5


def test_the_next_run_gets_an_empty_directory(run):
    lines = "print(os.path.exists('log.txt'), os.path.exists(os.path.expanduser('~/log.txt')))\n"
    lines += "open('log.txt', 'w').close(); open(os.path.expanduser('~/log.txt'), 'w').close()"
    assert [run(lines, steps=2).output for _ in range(2)] == ["False False\nTrue True\n"] * 2


def test_a_run_has_a_user_name(run):
    assert run("import getpass; print(getpass.getuser())").output == "gridarena\n"


def test_pyplot_saves_a_figure(run):
    lines = "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.savefig('a.png'); print(os.path.exists('a.png'))"
    assert run(lines).output.endswith("True\n")


def test_a_shelf_and_a_memory_map_are_written(run):
    lines = """
        import shelve, numpy
        with shelve.open('cache') as shelf:
            shelf['key'] = 1
        values = numpy.memmap('values', mode='w+', shape=1)
        values[0] = 2
        values.flush()
        with shelve.open('cache') as shelf:
            print(shelf['key'], numpy.fromfile('values', 'uint8'))
    """
    assert run(lines).output == "1 [2]\n"


def test_numba_caches_a_function(run):
    lines = """
        import numba
        @numba.njit(cache=True)
        def double(value):
            return 2 * value
        print(double(2), any(name.endswith('.nbi') for name in os.listdir('__pycache__')))
    """
    assert run(lines).output == "4 True\n"
