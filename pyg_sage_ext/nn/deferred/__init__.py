"""`to_minibatch`: run a user's ``forward`` on stand-ins, then compute only the rows that count.

``forward`` runs on every call, on `Deferred` tensors. An operation that `rules` knows to treat
each row alone, and a GraphSAGE layer, only become `nodes` of a graph. Any other operation is run
at once on all its rows, which is always right. When ``forward`` returns, `evaluation` works out
backwards from the seeds how many rows each node needs, and computes those.
`guard` sees to it that nothing which a node reads has changed by then.

Tracing anew costs a few microseconds an operation. In return nothing goes stale: a trace that was
kept would hold on to a flag, a rate or a random choice that the model has since changed.
"""
