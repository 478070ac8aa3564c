agent:
  id: experiment-fixer
  description: Mends the code of failed jobs with a language model.
  max_concurrency: 4

capabilities:
  - name: fix_experiment
    description: Given a command, the end of its log and its source files, returns the files to replace.
    input_schema:
      type: object
      required: [command, log, files]

# Each call spends the model's tokens. A worker calls as the job's submitter, who always has a token.
allow_scope:
  callers: ["*"]
