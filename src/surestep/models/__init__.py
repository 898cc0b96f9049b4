"""What reads an `nn.Module`: parameter groups, and the routing between Muon and AdamW."""
