"""Where the bytes are: from a folder or a hub id to one index of tensors."""
