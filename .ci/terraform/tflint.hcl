# The rules that are built into tflint, so that it downloads nothing.
plugin "terraform" {
  enabled = true
  preset  = "all"
}
