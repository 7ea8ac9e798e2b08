"""An Optuna study with a child run per trial. Run it again to add trials to the same run."""

import _this_machine  # noqa: F401
import optuna
from sklearn.datasets import load_iris
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

from trackhub.integrations.optuna import TrackhubTracker, run_of

train_x, val_x, train_y, val_y = train_test_split(*load_iris(return_X_y=True), random_state=0)


def objective(trial: optuna.Trial) -> float:
    model = SGDClassifier(alpha=trial.suggest_float("alpha", 1e-5, 1e-1, log=True), random_state=0)
    run = run_of(trial)
    for epoch in run.epochs(5):
        model.partial_fit(train_x, train_y, classes=[0, 1, 2])
        run.log({"train/acc": model.score(train_x, train_y)})
        trial.report(model.score(val_x, val_y), epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return float(model.score(val_x, val_y))


study = optuna.create_study(
    study_name="iris-sgd", storage="sqlite:///optuna.db", direction="maximize", load_if_exists=True
)
TrackhubTracker("iris").optimize(study, objective, n_trials=8)
