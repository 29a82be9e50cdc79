"""Process groups, the placement of the target, and DDP, ZeRO and FSDP."""
