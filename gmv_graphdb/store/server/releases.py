"""The Neo4j releases that the local server can run."""

from dataclasses import dataclass, field
from pathlib import Path

from gmv_graphdb.errors import Error


@dataclass(frozen=True)
class Release:
    series: str
    version: str
    # The Java versions that Neo4j supports, in ascending order. Later ones run with a warning.
    java_versions: tuple[int, ...]
    main_class: str
    # Neo4j refuses to start with an unknown setting, so these can't be common to all releases.
    default_settings: dict[str, str] = field(default_factory=dict)
    privacy_settings: dict[str, str] = field(default_factory=dict)

    @property
    def jar_list(self) -> Path:
        """Lines of SHA-256, size and Maven path, written by scripts/pin_neo4j.py."""
        return Path(__file__).with_name(f"jars-{self.series}.txt")


# In ascending order.
RELEASES = (
    Release("5.26", "5.26.30", (17, 21), "org.neo4j.server.CommunityEntryPoint"),
    Release(
        "2026",
        "2026.10.2",
        (21, 25),
        "org.neo4j.server.Neo4jCommunity",
        # This applies when a database is created, so an existing one keeps its language.
        default_settings={"db.query.default_language": "CYPHER_25"},
        # Without these it announces itself on the local network.
        privacy_settings={"dbms.fleet_manager.enabled": "false", "server.fleet_discovery.enabled": "false"},
    ),
)


def get_release(series: str) -> Release:
    for release in RELEASES:
        if release.series == series:
            return release
    supported_series = " or ".join(release.series for release in RELEASES)
    raise Error(f"The local server runs Neo4j {supported_series}, not {series!r}. Check GMV_NEO4J_SERIES.")
