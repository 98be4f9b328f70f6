//! The gateway's HTTP surface, against fakes of control and of workers on loopback.

// `json!` recurses for each field, and a sandbox has many.
#![recursion_limit = "256"]

mod api;
mod fake_control;
mod fake_worker;
mod keys;
mod memory;
mod network;
mod openapi;
mod proxy;
mod refusals;
mod region;
mod starts;
