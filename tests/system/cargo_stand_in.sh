#!/bin/sh
mkdir -p target/release && ln /built/reach target/release/reach
