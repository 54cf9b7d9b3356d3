"""Model definitions, each written once against `backends.interface.Ops`."""
