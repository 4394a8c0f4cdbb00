//! Starting, logging, running out of resources, and stopping.

pub(crate) mod callers;
pub(crate) mod exhaustion;
pub(crate) mod exit;
pub(crate) mod files;
pub(crate) mod logging;
pub(crate) mod startup;
pub(crate) mod switching;
