_target_: bytelm.Transformer
context: ${dataset.context}
width: 96
heads: 4
blocks: 4
dropout: 0.1
