"""`setup --tools` and `--kaldi`: the programs that recipes call."""
