import networkx
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.diagnosis.model.graph import ends, layers


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=20))
def test_ends_and_layers_are_those_that_networkx_finds(edges):
    graph, source = networkx.DiGraph(edges), edges[0][0]
    found = ends(list(graph), graph.succ, graph.pred)
    assert sorted(map(sorted, found)) == sorted(map(sorted, networkx.attracting_components(graph)))
    assert list(layers([source], graph.succ)) == list(networkx.bfs_layers(graph, source))
