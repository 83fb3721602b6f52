"""Graphs as arrays: conversion, subgraphs, colour refinement and node selection."""
