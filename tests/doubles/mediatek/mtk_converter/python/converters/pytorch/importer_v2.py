import torch


def is_fx_node_supported(node):
    assert isinstance(node, torch.fx.Node) and node.op == "call_function"
    return "cumsum" not in node.target.__name__
