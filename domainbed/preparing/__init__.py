"""Users' files to examples, for `prepare` and `predict`. Start at `reading.py`, which runs these stages:

    find the files      files
    read a table        tables (every format), text (CSV and its kin), signals (sound, WFDB, EDF),
                        benchmark_formats (ARFF, svmlight), cells (numbers)
    choose columns      derived (as the flags describe them), choosing (where no flag says), columns
    parse rows          rows, sensors (whose rows are they?)
    join and resample   clocks, joining
    label               labels, mapping
    cut examples        windows, or arrays for examples that come whole
    check               checks, units
    write               writing, groups, summary

`recipe.py` declares the flags, `stages.py` what passes between the stages, and `names.py` when two names are one.
"""
