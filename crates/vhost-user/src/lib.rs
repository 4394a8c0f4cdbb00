//! A vhost-user network back end: protocol, guest memory and virtqueues.
