"""Drop-ins for TorchCFM, flow_matching and diffusers. docs/integrations.md lists what differs."""
