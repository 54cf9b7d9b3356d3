"""Cache bookkeeping, all in integers. The tensors that blocks stand for are a back end's."""
