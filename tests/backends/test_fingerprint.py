"""The kernel cache's keys follow the code generator, however jitnet is installed."""

import ast
import compileall
import shutil
from pathlib import Path

from devices import in_new_process

import jitnet as jn

PACKAGE = Path(jn.__file__).parent


def copy_of_the_package(folder):
    return shutil.copytree(PACKAGE, folder / "jitnet", ignore=shutil.ignore_patterns("__pycache__"))


def test_a_change_to_any_module_of_the_backends_changes_the_digest(tmp_path):
    package = copy_of_the_package(tmp_path)
    files = [*package.glob("backends/**/*.py"), package / "compiler" / "ir" / "dtypes.py"]
    source = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from jitnet.backends.fingerprint import generator_digest

        digests = {{generator_digest(), generator_digest.__wrapped__()}}
        for path in {list(map(str, files))!r}:
            with open(path, "a") as file:
                file.write("# changed")
            digests.add(generator_digest.__wrapped__())
        print(len(digests))
    """
    assert int(in_new_process(source)) == 1 + len(files)


def test_code_that_is_compiled_into_kernels_imports_only_what_the_digest_covers():
    imported = set()
    for path in PACKAGE.glob("backends/**/*.py"):
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        if any(node.module.startswith("numba") or node.module == "llvmlite" for node in nodes):
            imported |= {node.module for node in nodes if node.module.startswith("jitnet")}
    outside = {name for name in imported if not name.startswith("jitnet.backends")}
    assert outside == {"jitnet.compiler.ir.dtypes", "jitnet.errors"}


def test_a_zip_archive_without_sources_runs_ops_and_compiles_in_workers(tmp_path):
    package = copy_of_the_package(tmp_path / "app")
    compileall.compile_dir(package, legacy=True, quiet=2)
    for path in package.rglob("*.py"):
        path.unlink()
    archive = shutil.make_archive(tmp_path / "app", "zip", package.parent)
    shutil.rmtree(package)
    source = f"""
        import sys
        sys.path.insert(0, {archive!r})
        import jitnet as jn
        from jitnet.backends import compilation

        compilation.cores, compilation._WORTH_A_SERVER = lambda: 2, 1
        print({archive!r} in jn.__file__, (jn.ones(3) * 2).tolist(), "numba" in sys.modules)
    """
    said = in_new_process(source, JITNET_CACHE_DIR=tmp_path / "cache")
    assert said.strip() == "True [2.0, 2.0, 2.0] False"
