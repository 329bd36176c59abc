! One of three steps on the same Fortran files: 1 writes, 2 rewrites in place and shortens, 3 checks and appends.
program records
  implicit none
  integer, parameter :: n = 300007
  integer :: stream, sequential, text, i, status, number
  integer :: values(n), back(n)
  character :: step

  call get_command_argument(1, step)
  values = [(i * 31, i = 1, n)]
  open (newunit=stream, file='stream.dat', access='stream', form='unformatted')
  open (newunit=sequential, file='sequential.dat', form='unformatted')
  open (newunit=text, file='log.txt', position='append')
  write (text, '(a, a)') 'step ', step

  select case (step)
  case ('1')
    write (stream) (values(i), i = 1, n), values
    do i = 1, 3
      write (sequential) i, values
    end do
  case ('2')
    write (stream, pos=4 * n + 1) -values
    read (sequential) number, back
    if (number /= 1 .or. any(back /= values)) error stop 'the first record is wrong'
    write (sequential) 20, values(:1000)
  case ('3')
    read (stream) back
    if (any(back /= values)) error stop 'the part that was kept is wrong'
    read (stream) back
    if (any(back /= -values)) error stop 'the part that was rewritten is wrong'
    read (sequential) number
    read (sequential) number, back(:1000)
    if (number /= 20 .or. any(back(:1000) /= values(:1000))) error stop 'the rewritten record is wrong'
    read (sequential, iostat=status) number
    if (.not. is_iostat_end(status)) error stop 'the file was not shortened'
  end select
end program records
