//! The agent's real server on loopback. Like the agent, these tests need root and cgroup v2.

#![cfg(test)]

mod agent;
mod commands;
mod files;
mod hooks;
mod reports;
mod tunnel;
