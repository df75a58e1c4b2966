//! The part of hotfix that lives in the target.
#![no_std]
