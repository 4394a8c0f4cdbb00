//! TCP: transfers, recovery, endings and the loopback bypass.

pub(crate) mod big_tcp;
pub(crate) mod bypass;
pub(crate) mod churn;
pub(crate) mod endings;
pub(crate) mod fallbacks;
pub(crate) mod recovery;
pub(crate) mod transfers;
