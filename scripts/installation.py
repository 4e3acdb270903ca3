"""A PostgreSQL installation, and private copies of it to install test builds into.

    python3 -m scripts.installation PG_CONFIG FOLDER

copies the installation into FOLDER and prints the path of the copy's pg_config.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

PROGRAMS = ("pg_*", "postgres", "initdb", "psql", "createdb", "dropdb", "vacuumdb", "pgbench")


@dataclass(frozen=True)
class Installation:
    pg_config: str = field(default_factory=lambda: os.environ.get("PG_CONFIG", "pg_config"))

    def folder(self, name: str) -> Path:
        """`name` is an option of pg_config, such as bindir."""
        return Path(subprocess.check_output([self.pg_config, f"--{name}"], text=True).strip())

    @property
    def has_pgvector(self) -> bool:
        return (self.folder("pkglibdir") / "vector.so").exists()

    def copy(self, root: Path) -> "Installation":
        """PostgreSQL finds its folders relative to its programs, so the layout is kept."""
        root = root.resolve()

        def moved(path: Path) -> Path:
            return root / path.relative_to("/")

        for folder in map(self.folder, ("pkglibdir", "sharedir")):
            ours = shutil.ignore_patterns("vector_ann*")
            shutil.copytree(folder, moved(folder), symlinks=True, ignore=ours, dirs_exist_ok=True)
        bindir = self.folder("bindir")
        moved(bindir).mkdir(parents=True, exist_ok=True)
        for program in (found for pattern in PROGRAMS for found in bindir.glob(pattern)):
            shutil.copy(program, moved(program))
            if (bindir.parent / "conda-meta").is_dir():
                moved(bindir.parent / "conda-meta").mkdir(exist_ok=True)  # for copies of the copy
                _move_conda_prefix(moved(program), bindir.parent, moved(bindir.parent))
        public, server = self.folder("includedir"), self.folder("includedir-server")
        for headers in [public] if server.is_relative_to(public) else [public, server]:
            moved(headers).parent.mkdir(parents=True, exist_ok=True)
            if not moved(headers).is_symlink():
                moved(headers).symlink_to(headers)
        # Under root the server runs as another user.
        subprocess.run(["chmod", "-R", "a+rX", root], check=True)

        copy = Installation(str(moved(bindir) / "pg_config"))
        if not all(copy.folder(name).is_relative_to(root) for name in ("pkglibdir", "sharedir")):
            raise RuntimeError(f"a copy of {self.pg_config} still uses the original's folders")
        return copy


def _move_conda_prefix(program: Path, old: Path, new: Path) -> None:
    """conda's builds do not relocate: they hold their prefix, padded so that it can be replaced."""

    def replace(padded: re.Match[bytes]) -> bytes:
        text = padded[0].rstrip(b"\0").replace(bytes(old), bytes(new))
        if len(text) >= len(padded[0]):
            raise RuntimeError(f"the path {new} is too long for conda's PostgreSQL")
        return text.ljust(len(padded[0]), b"\0")

    program.write_bytes(
        re.sub(re.escape(bytes(old)) + rb"[^\0]*\0+", replace, program.read_bytes())
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(Installation(sys.argv[1]).copy(Path(sys.argv[2])).pg_config)
