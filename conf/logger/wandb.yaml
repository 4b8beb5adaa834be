name: wandb
project: autorel  # The W&B project.
entity: null  # The W&B team; by default, your own account.
group: null  # The group of the runs; by default, the work directory's name.
text: false  # Also send the queries and titles of the most confident mistakes.
