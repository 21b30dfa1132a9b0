"""The watcher of a stack's runs while no command of the user's is: a Cloud Run job, or a process on `local`."""
