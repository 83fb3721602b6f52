"""Rewrite the lists of Neo4j's jars, after a version in releases.py has changed. Needs Maven.

python scripts/pin_neo4j.py [SERIES ...]
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gmv_graphdb.store.server.releases import RELEASES, Release, get_release

POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>gmv</groupId><artifactId>pin</artifactId><version>1</version>
  <dependencies><dependency>
    <groupId>org.neo4j</groupId><artifactId>neo4j</artifactId><version>{version}</version>
  </dependency></dependencies>
</project>"""


def write_jar_list(release: Release, maven: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "pom.xml").write_text(POM.format(version=release.version), encoding="utf-8")
        goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", "-Dmdep.useRepositoryLayout=true"]
        options = ["--quiet", "--batch-mode", "--strict-checksums", "-DoutputDirectory=jars"]
        subprocess.run([maven, *options, *goal], cwd=directory, check=True)
        jar_directory = Path(directory, "jars")
        lines = []
        for jar in sorted(jar_directory.rglob("*.jar")):
            content = jar.read_bytes()
            maven_path = jar.relative_to(jar_directory).as_posix()
            lines.append(f"{hashlib.sha256(content).hexdigest()} {len(content)} {maven_path}\n")
    release.jar_list.write_text("".join(lines), encoding="ascii", newline="\n")
    print(f"Pinned {len(lines)} jars of Neo4j {release.version} in {release.jar_list}")


if __name__ == "__main__":
    maven = shutil.which("mvn") or sys.exit("Maven (mvn) is not on the PATH.")
    for release in map(get_release, sys.argv[1:]) if sys.argv[1:] else RELEASES:
        write_jar_list(release, maven)
