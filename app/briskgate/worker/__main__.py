from briskgate.runners.loader import load_runner, plan_model
from briskgate.worker.process import main

main(plan_model, load_runner)
