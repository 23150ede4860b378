"""Operations on a table outside training: read, write, erase, sample and top-k."""
