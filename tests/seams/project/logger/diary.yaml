_target_: parts.Diary
path: ???
fails_at: null
