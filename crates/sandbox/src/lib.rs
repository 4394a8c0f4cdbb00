//! Namespaces, privileges and seccomp for passt and pasta.
