"""Run it to serve two real Fed-BioMed nodes from the current folder. They are forked, to import only once."""

import multiprocessing
from pathlib import Path

import numpy as np
from fedbiomed.node.config import node_component
from fedbiomed.node.node import Node
from fedbiomed_plans import samples

SIZES = {"north": 40, "south": 20}


def serve(name):
    table = Path(f"{name}.csv").absolute()
    rows = np.column_stack(samples(SIZES[name], seed=SIZES[name]))
    np.savetxt(table, rows, delimiter=",", header="a,b,c,label", comments="")
    node = Node(node_component.initiate(root=str(Path(name).absolute()), alias=name), {"gpu": False})
    node.dataset_manager.add_database(name, "csv", ["tiny"], "Synthetic", str(table))
    node.start_messaging()
    node.task_manager()


if __name__ == "__main__":
    for name in SIZES:
        multiprocessing.get_context("fork").Process(target=serve, args=[name]).start()
