from jobs import HERE

PAIRS = HERE / "calibration-pairs.json"


def fit_and_publish():
    pass
