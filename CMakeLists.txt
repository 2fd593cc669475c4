cmake_minimum_required(VERSION 3.20)
project(seqserve LANGUAGES CXX)
