"""Operations that all ranks take part in."""
