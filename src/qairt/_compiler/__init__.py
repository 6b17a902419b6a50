"""From a graph to a context binary: conversion, legalization, lowering and storage."""
