# MLflow. Needs the mlflow extra.
defaults: [/settings/logger/mlflow]
