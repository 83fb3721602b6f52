"""Imported only by the fork server, so that each featuriser process starts with PyG and RDKit loaded."""

import signal
from importlib import import_module

from gmv_graphdb.inference.user_code import ignore_import_warnings
from gmv_graphdb.pipeline.startup import import_pyg

signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command's process handles interrupts.
ignore_import_warnings()
import_pyg()
import_module("gmv_graphdb.pipeline.featurisation")
import_module("gmv_graphdb.files.molecules.featurisers")
