//! Options, logging and start-up for passt and pasta.
