//! The event loop that joins a guest's link to host sockets.
