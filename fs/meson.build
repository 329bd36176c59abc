# Each folder may use only those before it.
subdir('base')
subdir('job')
subdir('net')
subdir('meta')
subdir('data')
subdir('control')
subdir('mount')
subdir('preload')
