name: wandb
project: autorel
entity: null
group: null  # null groups runs by work directory.
text: false  # Send the queries and titles of the most confident mistakes.
