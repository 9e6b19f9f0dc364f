# Give the text file as dataset.root=FILE.
_target_: bytelm.Text
root: ???
context: 32
